"""Apply a trained adapter to unlabeled images, in bounded memory."""
