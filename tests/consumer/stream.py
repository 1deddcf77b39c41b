"""Live input, for tests of what happens in mid-stream."""

import threading
import time

from tests.cluster.helpers import until
from tests.consumer.apps import make_lines


class Stream(threading.Thread):
    """Publishes without a pause until the block ends."""

    def __init__(self, cluster, selector):
        super().__init__()
        self.cluster, self.selector = cluster, selector
        self.lines, self.written, self.ending, self.error = [], {}, False, None

    def run(self):
        try:
            while not self.ending:
                lines = make_lines(20, seed=len(self.lines))
                self.written = self.cluster.publish(self.selector, lines)
                self.lines += lines
                time.sleep(0.005)
        except Exception as error:
            self.error = error

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.ending = True
        self.join()
        assert self.error is None

    def await_progress(self, app):
        before = app.progress()
        until(lambda: app.progress() != before)
