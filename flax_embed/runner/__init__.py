"""From what the user asked for to a trained model: overrides, plan, fit, publish."""
