"""From a configuration to a job: placement, limits, sizing and tiers."""
