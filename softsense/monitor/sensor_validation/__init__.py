"""Stage 3: univariate checks that each instrument works, against limits learned from history."""
