"""Input and output: audio, recordings, manifests, trial and score lists, Kaldi formats."""
