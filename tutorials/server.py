"""The sentence encoder behind a FastAPI route, with a deadline and a fall-back."""

import argparse
import asyncio
from typing import Any

import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response

import gpudsl as gd
from tutorials import embeddings

LENGTHS = 16, 32, 48, 64


# --8<-- [start:index]
@gd.jit
def best_match(weights: Any, tokens: Any, mask: Any, known: Any, layers: int, heads: int) -> Any:
    query = embeddings.encode(weights, tokens, mask, layers, heads)
    return embeddings.nearest(query, known, 1).unwrap()


class Index:
    """Documents, embedded by so many of the model's layers. With none, it averages their words."""

    def __init__(self, embed: embeddings.Embedder, documents: list[str], layers: int) -> None:
        self.embed, self.documents, self.sizes = embed, documents, (layers, embed.sizes[1])
        vectors = embed.encode.program(embed.weights, *embed.tokens(documents), *self.sizes)
        self.known = gd.run(vectors).unwrap()

    @gd.do
    def search(self, query: str) -> gd.Do[dict[str, Any]]:
        inputs = self.embed.weights, *self.embed.tokens([query]), self.known
        found = yield from best_match.program(*inputs, *self.sizes)
        cosine, place = (x.item() for x in (yield from gd.download(found)))
        return {"document": self.documents[place], "cosine": cosine, "layers": self.sizes[0]}


# --8<-- [end:index]
# --8<-- [start:route]
async def hang_up(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


def application(full: Index, rough: Index, deadline: float, on: gd.Target | None) -> FastAPI:
    app, running = FastAPI(), set()

    def answer(query: str) -> gd.GPU[dict[str, Any]]:
        search = full.search(query).timeout(deadline).recover(lambda _: rough.search(query))
        return gd.bracket(
            gd.defer(lambda: running.add(ticket := object()) or ticket),
            lambda _: search,
            lambda ticket: gd.defer(lambda: running.remove(ticket)),
        )

    @app.get("/search")
    async def search(query: str, request: Request) -> Any:
        async with asyncio.TaskGroup() as tasks:
            work = tasks.create_task(gd.run_async(answer(query), on))
            gone = tasks.create_task(hang_up(request))
            work.add_done_callback(lambda _: gone.cancel())
            gone.add_done_callback(lambda _: work.cancel())
        if work.cancelled():
            return Response(status_code=499)  # Nobody will read it.
        match work.result():
            case gd.GPUSuccess(found):
                return found
            case gd.GPUFailed(error):
                raise HTTPException(503, error.message)

    @app.get("/running")
    async def count() -> int:
        return len(running)

    return app


# --8<-- [end:route]
def indexes(model: str, documents: list[str], on: gd.Target | None) -> list[Index]:
    """The full one and the rough one, with every length of query compiled."""
    embed = embeddings.Embedder(model, on)
    embed.tokenizer.enable_truncation(LENGTHS[-1])
    embed.tokenizer.enable_padding(pad_to_multiple_of=LENGTHS[0])
    both = [Index(embed, documents, layers) for layers in (embed.sizes[0], 0)]
    warm_up = [index.search("a " * (n - 2)) for index in both for n in LENGTHS]
    gd.run(gd.sequence(warm_up), on).unwrap()
    return both


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=embeddings.MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--on", help="an interpreter")
    parser.add_argument("--deadline", type=float, default=0.1, help="in seconds")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    if not options.deadline >= 0:
        parser.error("the deadline must be 0 or more")
    try:
        full, rough = indexes(options.model, embeddings.DOCUMENTS, options.on)
    except Exception as error:  # The hub, the file system and each reader have errors of their own.
        raise SystemExit(f"cannot start: {error.__cause__ or error}") from None
    uvicorn.run(application(full, rough, options.deadline, options.on), port=options.port)


if __name__ == "__main__":
    main()
