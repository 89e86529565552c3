# Each entry becomes the asset raw_NAME, with these columns of reference/NAME.csv.
airlines: [carrier, name]
airports: [faa, name]
planes: [tailnum, seats]
