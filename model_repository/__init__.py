"""The configs and adapters from which `covidnets export` makes each model version."""
