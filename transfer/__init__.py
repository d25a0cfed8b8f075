"""Values: shapes, layouts, literals and their transfer to and from devices."""

from transfer.element_type import ElementType
from transfer.layout import Layout
from transfer.literal import Literal
from transfer.manager import ShapedBuffer, TransferManager
from transfer.shape import Shape

__all__ = ["ElementType", "Layout", "Literal", "Shape", "ShapedBuffer", "TransferManager"]
