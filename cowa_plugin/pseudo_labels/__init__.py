"""Pseudo-labeling of a target domain, as functions of tensors that train nothing and mutate no argument.

Other packages use only the names below and the modules `queries`, `zero_shot` and `constants`.
`docs/method.md` explains the model.
"""

from cowa_plugin.pseudo_labels.labeler import PseudoLabeler
from cowa_plugin.pseudo_labels.types import PseudoLabels, SideInformation, TargetOutputs

__all__ = ["PseudoLabeler", "PseudoLabels", "SideInformation", "TargetOutputs"]
