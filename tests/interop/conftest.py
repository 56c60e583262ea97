import torch

# When the garbage collector frees a killed run's loader, torch waits this long for each of its workers.
torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.5
