"""Train a two-tower recommender, made with GraphBuilder, on synthetic users and items."""

import argparse

import numpy as np

import basalt_compile as bc
from basalt_compile import nn, optim

FEATURES, TASTES, USERS, ITEMS = 768, 8, 2000, 500


def two_towers() -> nn.Module:
    builder = nn.GraphBuilder().add_inputs("user", "item")
    for side in ("user", "item"):
        tower = nn.Sequential(nn.Linear(FEATURES, 128), nn.ReLU(), nn.Linear(128, 64), nn.Tanh())
        builder.add_layer(f"{side}_tower", tower, side)
    builder.add_layer("score", lambda user, item: (user * item).sum(axis=-1), "user_tower", "item_tower")
    return builder.set_outputs("score").build()


def population(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Hidden tastes, and noisy features that depend on them, as the embeddings of a profile or a description would."""
    tastes = rng.standard_normal((count, TASTES))
    features = tastes @ rng.standard_normal((TASTES, FEATURES)) + 2 * rng.standard_normal((count, FEATURES))
    return tastes, (features / 10).astype(np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args()

    rng = np.random.default_rng(0)
    (user_tastes, users), (item_tastes, items) = population(rng, USERS), population(rng, ITEMS)
    likes = user_tastes @ item_tastes.T > 2
    known = USERS * 9 // 10  # the other users are never trained on

    def pairs(first_user: int, last_user: int, count: int) -> tuple[np.ndarray, ...]:
        who, what = rng.integers(first_user, last_user, count), rng.integers(ITEMS, size=count)
        return users[who], items[what], likes[who, what]

    model = two_towers()
    user, item = bc.input("user", ("batch", FEATURES)), bc.input("item", ("batch", FEATURES))
    liked = bc.input("liked", ("batch",))
    loss = bc.bce_with_logits(model(user, item), liked)
    step = bc.compile([user, item, liked], loss, optimizer=optim.AdamW(model.parameters(), lr=1e-3))
    training, held_out = pairs(0, known, 20_000), pairs(known, USERS, 2000)
    bc.fit(step, training, epochs=options.epochs, batch_size=256, validate=held_out, progress=True)

    # The towers serve apart: items are embedded once, and a user is matched against all of them in one product.
    catalogue = bc.constant(bc.compile([item], model["item_tower"](item))(items))
    recommend = bc.compile([user], bc.top_k(model["user_tower"](user) @ catalogue.T, 10)[1])
    hits = np.take_along_axis(likes[known:], recommend(users[known:]), axis=1)
    print(f"liked among the top 10 for new users: {hits.mean():.1%} (by chance: {likes[known:].mean():.1%})")


if __name__ == "__main__":
    main()
