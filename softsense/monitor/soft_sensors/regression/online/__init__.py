"""The online update of a regression model by each lab result, both live and in training."""
