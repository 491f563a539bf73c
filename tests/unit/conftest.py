from hypothesis import HealthCheck, settings

# Seeded, so that a failure repeats, and with no deadline, since speed is the benchmarks' business.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
