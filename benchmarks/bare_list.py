"""The floor for a cold start: pages through each kind, keeps nothing, and prints the seconds."""

import asyncio
import ssl
import sys
import time

import aiohttp
import orjson

_PATHS = (
    "/api/v1/services",
    "/apis/discovery.k8s.io/v1/endpointslices",
    "/apis/networking.k8s.io/v1/ingresses",
)


async def _list(session: aiohttp.ClientSession, path: str) -> None:
    query = {"limit": "500", "continue": ""}
    while True:
        async with session.get(path, params=query, raise_for_status=True) as response:
            query["continue"] = orjson.loads(await response.read())["metadata"].get("continue")
        if not query["continue"]:
            return


async def _main(url: str, ca: str, token: str) -> None:
    context = ssl.create_default_context(cafile=ca)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    headers = {"Authorization": f"Bearer {token}", "Accept-Encoding": "identity"}
    began, connector = time.perf_counter(), aiohttp.TCPConnector(ssl=context)
    async with aiohttp.ClientSession(url, headers=headers, connector=connector) as session:
        await asyncio.gather(*(_list(session, path) for path in _PATHS))
    print(time.perf_counter() - began)


if __name__ == "__main__":
    asyncio.run(_main(*sys.argv[1:]))
