"""Training and validation of regression models. The entry point is `trainer.train_regression_model`."""
