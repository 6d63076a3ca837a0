"""From a configuration to a job: placement, limits, sizing, tiers and sharing."""
