"""What the speech recipes share: audio, corpora, features and the model. It is not part of brain_core."""
