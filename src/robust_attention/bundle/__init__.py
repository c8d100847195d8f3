"""`bundle`: what a report needs of some runs, without what says who made them."""
