scale: [0.5, 2.0] # a random factor on the size at which images are scored
largest_class_share: 0.75 # a crop is drawn again, up to ten times, while one class has more of it
flip: 0.5
photometric: true # brightness, contrast, saturation and hue
