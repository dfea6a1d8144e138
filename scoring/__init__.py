"""Zero-shot tasks, and a model's likelihoods and figures on them and on a corpus."""

from common.moved import keep_old_names

keep_old_names(__name__)
