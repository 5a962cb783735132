"""Judge the trained model's samples with a classifier: python examples/digits/evaluate.py FOLDER"""

import argparse
from pathlib import Path

import corpus
import numpy as np
from draw import SAMPLING, caption, complete, continue_clip
from sklearn.metrics import pairwise_distances_argmin_min
from sklearn.svm import SVC

import unspool
from unspool.media import Image, MediaVocab


def flat(images):
    return np.reshape(images, (len(images), -1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--samples", type=int, default=100, help="per digit and scale")
    parser.add_argument("--scales", type=float, nargs="+", default=[1, 1.5, 2, 3, 5])
    arguments = parser.parse_args()
    engine, vocab = unspool.load(arguments.folder, backend="native"), MediaVocab.load(arguments.folder)
    images, held_out, labels, held_labels = corpus.split()
    classifier = SVC(gamma=0.001).fit(flat(images), labels)

    def report(name, samples, wanted):
        distances = pairwise_distances_argmin_min(flat(samples), flat(images))[1]
        recognised = classifier.score(flat(samples), wanted)
        distinct = len(np.unique(samples, axis=0)) / len(samples)
        copies = np.mean(distances < 0.5)  # Images that differ are at least 1 apart.
        print(f"| {name} | {recognised:.1%} | {distinct:.1%} | {copies:.1%} | {np.median(distances):.1f} |", flush=True)

    print(
        "| Images | Recognised | Distinct | Exact copies | Distance to nearest training image |\n" + "| --- " * 5 + "|"
    )
    for scale in arguments.scales:
        results = engine.generate_batch(
            corpus.NAMES, constraint=Image(vocab), n=arguments.samples, guidance_scale=scale, **SAMPLING
        )
        samples = [candidate.value[0].codes for result in results for candidate in result.candidates]
        report(f"Guidance {scale:g}", samples, np.repeat(range(10), arguments.samples))
    named = [(corpus.NAMES[label], image) for label, image in zip(held_labels, held_out, strict=True)]
    report("Top half given", [complete(engine, vocab, name, image[:4]).codes for name, image in named], held_labels)
    report("Real, held out", held_out, held_labels)

    captioned = np.mean([caption(engine, vocab, image) == name for name, image in named])
    continued = [
        np.array_equal(continue_clip(engine, vocab, f"{name} moving {move}", image).codes, corpus.clip(image, move))
        for (name, image), move in zip(named, list(corpus.MOVES) * len(named), strict=False)
    ]
    print(f"\nOf {len(named)} held-out images, {captioned:.1%} get the right caption,")
    print(f"and {np.mean(continued):.1%} are continued into a clip with every pixel right.")


if __name__ == "__main__":
    main()
