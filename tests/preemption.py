import itertools

from decodelab.engine.core.loop import Loop


def preempt_often(patch):
    """From now on, all jobs are preempted before every third step."""
    turns, advance = itertools.count(), Loop.advance

    def preempting(self, driver):
        if next(turns) % 3 == 2:
            self._read_back_to(0)
            while holders := self.scheduler.paused or self.scheduler.running:
                self.scheduler.preempt(next(reversed(holders)))
        advance(self, driver)

    patch.setattr(Loop, "advance", preempting)
