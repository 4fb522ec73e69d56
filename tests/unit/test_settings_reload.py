import asyncio
import contextlib

import watchfiles

from endpointsync.config.settings import Settings
from endpointsync.runtime.sidecar import Sidecar


def test_a_setting_that_changes_just_before_the_watch_stands_is_read(tmp_path, monkeypatch):
    watch = watchfiles.awatch

    def change_and_watch(*directories, **options):
        (tmp_path / "ENDPOINTSYNC_MODE").write_text("shadow")
        return watch(*directories, **options)

    async def follow():
        following = asyncio.create_task(sidecar.follow_files())
        for _ in range(5):
            await asyncio.sleep(0)
        following.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await following

    monkeypatch.setattr(watchfiles, "awatch", change_and_watch)
    sidecar = Sidecar(Settings(config_dir=tmp_path))
    asyncio.run(follow())
    assert sidecar.settings.mode == "shadow"
