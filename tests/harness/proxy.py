"""What the tests' threaded proxies share."""

import contextlib
import socket
import threading


class Proxy:
    """A subclass has the lists `sockets` and `threads`, and `release()` frees what it holds up."""

    def start(self, work, *arguments):
        thread = threading.Thread(target=work, args=arguments, daemon=True)
        thread.start()
        self.threads.append(thread)

    def close(self):
        """ThreadSanitizer ends the process if a socket is closed while a thread uses it."""
        self.release()
        for thread in self.threads:  # the first is the one that adds the others
            for end in self.sockets:
                with contextlib.suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)
            thread.join(10)
        for end in self.sockets:
            end.close()
