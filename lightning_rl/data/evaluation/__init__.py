"""How good a policy is: episodes played for their scores, and true values."""
