"""One of nginx's two subsystems, HTTP or stream: its catalog, its snapshot and its pusher."""

import asyncio
import time
from collections.abc import Callable

from endpointsync.compute import catalog
from endpointsync.compute.catalog import Definition
from endpointsync.compute.snapshot import Snapshot
from endpointsync.dataplane.nginx import Channel, NginxError, Reply
from endpointsync.dataplane.push import Pusher, Stance
from endpointsync.support import logs, metrics
from endpointsync.support.timing import Alarm, paced


class Plane:
    def __init__(
        self, name: str, snapshot: Snapshot, channel: Channel, stance: Callable[[], Stance]
    ) -> None:
        self.name, self.snapshot, self.channel = name, snapshot, channel
        self.pusher = Pusher(snapshot, channel, self._stance)
        self.pusher.on_reply = self._on_reply
        self.version = ""  # of the catalog that the snapshot has
        self.error = ""
        self.loaded = asyncio.Event()  # set once there is a version
        self._wider_stance = stance
        self._definitions: dict[str, Definition] = {}
        self._posted = Alarm()

    @property
    def catalog_is_current(self) -> bool:
        return self.pusher.reply is not None and self.pusher.reply.catalog == self.version

    def _stance(self) -> Stance:
        stance = self._wider_stance()
        return Stance.KEEP if stance is Stance.HOLD and not self.version else stance

    def _on_reply(self, reply: Reply) -> None:
        if reply.catalog != self.version:
            self._posted.set()

    async def follow_catalog(self) -> None:
        """Runs beside the pusher, so that reading a large post holds up no push."""
        while True:
            await self._posted.sleep(None)
            try:
                await self.read_catalog()
            except NginxError as error:
                self.error = str(error)  # the next reply brings another try
                await asyncio.sleep(0.1)

    async def read_catalog(self) -> None:
        if self.pusher.reply is None or self.catalog_is_current:
            return
        version = self.pusher.reply.catalog  # taken first, so the text is at least this new
        text = await self.channel.catalog()
        try:
            if text:  # a restarted nginx has no list yet, which is not a list of no backends
                await self._take(text)
            self.error = ""
        except (ValueError, RecursionError) as error:
            self.error = f"the controller's list cannot be read: {error}"
            logs.warning("the last catalog stays", plane=self.name, error=self.error)
        self.version = version
        self.loaded.set()
        self.pusher.alarm.set()

    async def _take(self, text: str) -> None:
        known = self._definitions
        listed = {each.name: each async for each in paced(catalog.read(text, known))}
        async for each in paced([e for name, e in listed.items() if known.get(name) is not e]):
            lead = self.snapshot.define(each, time.monotonic())
            if lead is not None:
                metrics.LEAD.observe(lead)
        for name in known.keys() - listed.keys():
            self.snapshot.depart(name, time.monotonic())
        self._definitions = listed
