"""Tables and plots that compare runs. It imports no torch.

`document.Report.of` has the whole path: `load` reads the records, `experiments` groups them, `spec` says what a table
asks for, `selection` finds it, and `table` works out the numbers. `document` puts those into words, for `writers`,
`latex` and `page` to format.
"""
