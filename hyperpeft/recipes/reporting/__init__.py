"""What a run or an evaluation writes for people: figures, TensorBoard events, text and the model card."""
