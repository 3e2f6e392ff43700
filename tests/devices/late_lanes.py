"""A stand-in for CUDA's side streams, to test the order of copies without a GPU."""

from collections import deque

import torch

from monai_gen.inferers.streaming.transfers import PinnedLink


class LateLane:
    """Makes a copy only when something waits for it or for a later one. Until then its target holds rubbish."""

    def __init__(self):
        self.queue, self.buffers, self.done, self.host_waits = deque(), 0, 0, 0

    def buffer(self, size):
        self.buffers += 1
        return torch.empty(size, dtype=torch.uint8)

    def copy(self, target, source):
        self.queue.append((target.fill_(255), source))
        return self.done + len(self.queue)

    def hold_kernels(self, event):
        while self.done < event:
            target, source = self.queue.popleft()
            target.copy_(source)
            self.done += 1

    def hold_host(self, event):
        self.host_waits += 1
        self.hold_kernels(event)


def late_link(device, buffer_bytes):
    up, down = LateLane(), LateLane()
    return PinnedLink(torch.device(device), buffer_bytes, up=up, down=down), up, down
