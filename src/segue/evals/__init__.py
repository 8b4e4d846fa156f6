"""Evaluation tasks that run through the real agent and are scored without a judge model."""
