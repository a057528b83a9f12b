"""Reports, their Markdown and HTML renderers, figures and TensorBoard summaries."""
