"""SmolLM2 as a stream of tokens: beside transformers, quantised, and at new lengths."""
