"""Devices: platforms, streams, events and memory. Knows no HLO."""

from stream_executor.collectives import Collective, Collectives, Group
from stream_executor.event import Event
from stream_executor.executor import Platform, StreamExecutor
from stream_executor.memory import DeviceMemory
from stream_executor.stream import Stream

__all__ = [
    "Collective",
    "Collectives",
    "DeviceMemory",
    "Event",
    "Group",
    "Platform",
    "Stream",
    "StreamExecutor",
]
