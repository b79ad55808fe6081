"""Preference tuning: DPO, SimPO, ORPO and KTO."""
