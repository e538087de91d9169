"""The calls of NVIDIA's driver that convgen makes, for cards that a test may make up."""

import os
from dataclasses import dataclass


@dataclass
class Card:
    architecture: int = int(os.environ.get("CONVGEN_EMULATED_SM", "90"))
    uuid: bytes = bytes(16)
    context_status: int = 0  # what making a context on it gives
    has_context: bool = False

    @property
    def shared_bytes(self):
        """The most for one block, from the CUDA programming guide."""
        return {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}[self.architecture] * 1024


class Driver:
    def __init__(self, *cards, status=0, version=13000):
        self.cards, self.status, self.version = cards or [Card()], status, version
        self.current, self._is_initialised = 0, False

    def cuInit(self, flags):
        self._is_initialised = not self.status
        return self.status

    def cuDriverGetVersion(self, answer):
        answer[0] = self.version

    def cuDeviceGetCount(self, answer):
        answer[0] = len(self.cards)

    def cuDeviceGet(self, answer, number):
        answer[0] = number
        return 0 if self._is_initialised else 3

    def cuDeviceGetName(self, name, size, device):
        name.value = b"emulator"

    def cuDeviceGetUuid_v2(self, uuid, device):
        uuid.raw = self.cards[device].uuid

    def cuDeviceGetAttribute(self, answer, attribute, device):
        major, minor = divmod(self.cards[device].architecture, 10)
        answer[0] = {75: major, 76: minor}[attribute]
