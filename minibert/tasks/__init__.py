"""Each task whole: its result type, prediction, loss and `fit`, on one predictor and one recipe."""
