from helpers import ROOT, tiny_flags

import train
from config import FRAMING_TOKENS

OBJECTIVES = list(FRAMING_TOKENS)
ENCODERS = OBJECTIVES[:4]


def config_of(objective):
    return str(ROOT / f"configs/{objective}_small.py")


def arguments(folders, objective, out_dir, **settings):
    settings = {"data_dir": folders / objective, "max_steps": 6, "zero_init_outputs": False} | settings
    return [config_of(objective), *tiny_flags(out_dir=out_dir, **settings)]


def pretrain(folders, objective, out_dir, **settings):
    assert train.main(arguments(folders, objective, out_dir, **settings)) == 0
    return out_dir
