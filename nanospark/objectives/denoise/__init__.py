"""The seven denoising objectives, and their encoders and encoder-decoders."""
