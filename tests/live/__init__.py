"""Real servers on a GPU, judged against unpatched transformers."""
