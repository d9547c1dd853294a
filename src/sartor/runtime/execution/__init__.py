"""What happens in a run: the engine behind a `Model`, and its working memory."""
