from silonorm.inference.predict import preprocess as preprocess  # ALIAS
