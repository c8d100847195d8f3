preset: full # 19 corruptions × 5 severities; standard is 15 × 5, and elliptical 19 × severities 1 to 3
corruptions: null # in place of the preset's: standard (15), extra (4), all, or a list of names
severities: null # in place of the preset's
samples: null # a limit on the images, which are the same for every model
seed: 0
generator: library # or torch: the same corruptions in batches, on the scoring device, with other random draws
