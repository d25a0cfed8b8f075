"""Values: shapes, layouts, literals and their transfer to and from devices."""

from transfer.element_type import ElementType
from transfer.layout import Layout
from transfer.manager import Literal, ShapedBuffer, TransferManager
from transfer.shape import Shape

__all__ = ["ElementType", "Layout", "Literal", "Shape", "ShapedBuffer", "TransferManager"]
