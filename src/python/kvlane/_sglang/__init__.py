"""SGLang's transfer back end `kvlane`, which its plug-in entry point loads. See docs/sglang.md."""
