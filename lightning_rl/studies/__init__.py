"""Sweeps over settings and seeds, behind `lightning-rl study`. The study file is the interface."""
