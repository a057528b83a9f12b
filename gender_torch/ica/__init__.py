"""Independent component analysis by infomax, on any device. Depends only on torch."""

from gender_torch.ica.infomax import Infomax
from gender_torch.ica.segments import SegmentPool

__all__ = ["Infomax", "SegmentPool"]
