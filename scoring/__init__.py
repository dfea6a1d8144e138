"""Zero-shot tasks, and a model's likelihoods and figures on them and on a corpus."""
