import matplotlib
import torch
from hypothesis import HealthCheck, Phase, settings

matplotlib.use("Agg")
torch.set_num_threads(1)
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
