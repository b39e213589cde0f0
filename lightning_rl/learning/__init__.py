"""The learning rules: targets, losses, returns, and the learner that composes them."""
