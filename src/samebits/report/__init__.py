"""An outcome as terminal text, JSON, a page or a certificate, and the progress on the way to it."""
