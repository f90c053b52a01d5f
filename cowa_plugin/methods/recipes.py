"""Published hyperparameters for each dataset, where they differ from a method's defaults.

Each entry is from the script named in its method's `Config`, unless a comment names another. The source
model's values are from SHOT's `object/run.sh`, and CoWA's defaults from `run_oh.sh` in Jhyun17/CoWA-JMDS.
`lr_decay` is proportional to the number of steps, because TLlib's gamma is constant.
A method inherits the entries of its base classes.
"""

from cowa_plugin.config import Recipe

_THIRTY_EPOCHS = {"epochs": 30, "lr_decay": 30.0}
_VISDA_MEMORY_BANK = {"epochs": 15, "neighbours": 5, "lr_decay": 10.0, "weight_decay": 1e-3}
_DOMAIN_NET_COMMON = {"epochs": 30, "steps_per_epoch": 2500, "bottleneck": 1024}

OFFICE31: Recipe = {"source": {"epochs": 100}}

OFFICE_HOME: Recipe = {
    "aad": {"epochs": 40, "beta": 0.0, "late_change": -1},  # office-home/train_tar_oh.sh
    "glc": {"pseudo_weight": 1.5},
    **dict.fromkeys(("dann", "cdan"), _THIRTY_EPOCHS),
    "mdd": {"epochs": 30, "lr_decay": 6.0, "bottleneck": 2048},
    "mcd": {"trade_off": 30.0},
    "mcc": _THIRTY_EPOCHS | {"steps_per_epoch": 1000, "bottleneck": 2048},
    "afn": {"entropy_weight": 0.0},
    "pada": _THIRTY_EPOCHS | {"steps_per_epoch": 500, "epochs": 60, "temperature": 0.01},
    "iwan": _THIRTY_EPOCHS | {"lr": 1e-3},
    "osbp": {"epochs": 30, "lr_decay": 4.5},
}

VISDA: Recipe = {
    "source": {"epochs": 10, "lr": 1e-3},
    "shot": {"lr": 1e-3, "pseudo_delay_epochs": 1},
    "cowa": {"epochs": 15, "warmup_epochs": 1},  # run_visda.sh
    "cowa-jmds": {"alpha": 2.0},  # run_visda.sh
    "nrc": _VISDA_MEMORY_BANK | {"expanded": 5, "late_change": 0},  # train_tar.py
    "aad": _VISDA_MEMORY_BANK | {"beta": 5.0},  # tar_adaptation.py
    "glc": {"epochs": 30, "lr": 1e-4},  # Open-set values. The open-partial script uses 20 epochs.
    "co-learn": {"confident": 0.1},
    **dict.fromkeys(("dann", "cdan"), _THIRTY_EPOCHS),
    "mdd": {"epochs": 30, "lr_decay": 6.0, "batch_size": 36},
    "mcd": {"trade_off": 1.0},
    "mcc": _THIRTY_EPOCHS | {"steps_per_epoch": 1000, "bottleneck": 256, "lr": 2e-3, "temperature": 3.0},
    "afn": {"entropy_weight": 0.0, "delta": 0.3, "batch_size": 36},
    "pada": {"epochs": 20, "lr_decay": 10.0, "trade_off": 0.4},
    "osbp": {"epochs": 30, "steps_per_epoch": 1000, "lr_decay": 9.0},
}

DOMAIN_NET: Recipe = {
    "glc": {"epochs": 10, "lr": 1e-4, "pseudo_weight": 1.5},
    "dann": _DOMAIN_NET_COMMON | {"lr_decay": 75.0},
    "cdan": _DOMAIN_NET_COMMON | {"lr_decay": 75.0, "random_width": 51200},
    **{name: _DOMAIN_NET_COMMON | {"lr_decay": 22.5} for name in ("dan", "jan")},
    "mdd": {"epochs": 40, "steps_per_epoch": 5000, "lr_decay": 40.0, "bottleneck": 2048},
    "mcd": _DOMAIN_NET_COMMON | {"trade_off": 120.0},
    "mcc": _DOMAIN_NET_COMMON
    | {"lr_decay": 75.0, "bottleneck": 2048, "batch_size": 32, "temperature": 2.0, "trade_off": 10.0},
    "afn": _DOMAIN_NET_COMMON | {"entropy_weight": 0.0, "trade_off": 0.01, "lr": 2e-3},
}

RECIPES: dict[str, Recipe] = {
    "digits": {"source": {"epochs": 10}},
    "Office31": OFFICE31,
    "OfficeCaltech": OFFICE31,
    "OfficeHome": OFFICE_HOME,
    "VisDA2017": VISDA,
    "DomainNet": DOMAIN_NET,
}

# There is no Office-31 script. Table 7 gives 1.65 times the time per image of Office-Home's 30 epochs.
PAPER_PRESET_RECIPES: dict[str, Recipe] = {"Office31": {"cowa": {"epochs": 50}}}
"""Estimated hyperparameters, which apply only when the whole network is fine-tuned."""
