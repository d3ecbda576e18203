"""From a schedule to C. Python decides every loop, tile and stride; the templates only spell them out."""
