import os

import torch

# Triton reads this at import time, and transformers imports Triton.
os.environ.setdefault("TRITON_INTERPRET", "0" if torch.cuda.is_available() else "1")
# Otherwise the hub client sends a telemetry request, even with `local_files_only`.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
