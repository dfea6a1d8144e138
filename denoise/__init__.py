"""The seven denoising objectives, and their encoders and encoder-decoders."""

from common.moved import keep_old_names

keep_old_names(__name__)
