"""Paragraphs for generated pages. Their places and figures are made up."""

_TEXT = """
Harbour dredging: The main channel was surveyed twice during the winter, and both surveys found
more silt than the model had predicted. Near the eastern breakwater the depth at low tide fell to
6.4 metres, which kept the larger colliers waiting outside. A suction dredger has been hired for
eleven weeks, and its spoil will be used to raise the salt marsh behind the old customs house.

Orchard yields: A late frost in April damaged about a fifth of the blossom on the lower terraces.
Trees on the upper slope escaped, and their fruit was unusually large because there was less of it
to share the water. Growers who had installed wind machines lost almost nothing. The cooperative
expects to press 38,000 litres of juice, against 45,500 in the previous season.

Library opening hours: Since the reading room began to stay open until nine, evening visits have
nearly doubled. Most of the newcomers are students, although shift workers also say that they can
now return books in person. Heating accounts for two thirds of the extra cost. The trustees will
review the arrangement in September, when the boiler is due to be replaced.

Bridge inspection: Engineers examined every bearing and about half of the riveted joints. Corrosion
is confined to the two outer girders, where a blocked drain has let salty water run down the web
for several years. No crack was found by ultrasonic testing. Until the steel has been cleaned and
painted, vehicles over 18 tonnes should follow the signed diversion through the industrial estate.

Water quality: Samples were drawn each Monday from fourteen points along the river. Nitrate rose
sharply after heavy rain, especially below the dairy farms, but returned to its usual level within
four days. Dissolved oxygen never dropped under 7.2 milligrams per litre. Mayfly larvae, which are
sensitive to pollution, have reappeared in the gravel beds above the weir.

Night trains: The sleeper service carried 61,300 passengers in its first full year. Cabins sold out
on Fridays, while the seated coach often ran half empty. Punctuality suffered in autumn, when track
repairs forced a long detour around the lake. Travellers praised the breakfast and complained about
the showers; new pumps have been ordered for all twelve carriages.

School kitchens: Cooking on the premises has proved cheaper than buying chilled meals from a central
supplier. Waste fell by 27 percent once children were allowed to choose their own portions. Lentil
soup remains unpopular, whatever it is called on the menu. Three smaller schools lack the space for
an oven, so their lunches will be delivered by bicycle from the nearest neighbour.

Archive digitisation: Volunteers have photographed the parish registers from 1742 to 1861. Faded ink
was the chief obstacle, and some leaves could be read only under ultraviolet light. Each surname is
indexed as it was written and also in a modern spelling. The bound volumes now rest in a vault kept
at 16 degrees, where they need no longer be handled by visitors.

Solar roofs: Panels on the depot generated slightly more electricity than their installer promised.
Output peaked in May rather than July, because the cells work better when they are cool. A battery
would let the buses charge overnight from the surplus, yet at current prices it would take thirteen
years to pay for itself. The committee prefers to wait for another quotation.

Glacier survey: Stakes drilled into the ice last summer show that the tongue has thinned by almost
three metres. Meltwater now collects in a lake behind the moraine, whose level is measured hourly
and sent by radio to the valley. The footpath to the refuge has been moved onto bare rock. Guides
advise walkers to cross the stream before noon, when its flow is still modest.

Clinic appointments: Reminders by text message cut the share of missed appointments from 9.1 to 5.6
percent. The gain was greatest among patients under thirty. Older people more often cancelled by
telephone, which allowed their slots to be offered to someone else. Waiting times for physiotherapy
are still too long, and a second therapist will join the practice in March.

Street trees: Of the 240 limes and maples planted along the ring road, all but seventeen survived
the drought. Those that died stood in narrow pits, where compacted soil shed the rain. Residents
who adopted a tree were given a watering can and a short leaflet. On hot afternoons the shaded
pavement was found to be eight degrees cooler than the open square.

Warehouse layout: Moving the fastest sellers next to the packing benches shortened the average walk
by a third. Heavy cartons are now stored at waist height, and reports of back strain have become
rare. The scanners still lose their signal behind the steel mezzanine. An additional antenna costs
less than a single day of mistaken orders, so it should be fitted without delay.

Museum loans: Two bronze mirrors and a painted chest will travel abroad for an exhibition on
merchant families. The lender insists that humidity stay between 45 and 55 percent throughout the
journey. A conservator will accompany the crates and inspect them on arrival. In exchange, the
gallery receives a set of nautical charts that has never been shown in this country.

Fishing quotas: Landings of herring were close to the permitted total, whereas cod fell well short.
Skippers blame warmer water, which seems to have pushed the shoals farther north. Trials of a net
with square meshes released most undersized fish unharmed. The auction hall has started to sell
online, and buyers from inland restaurants now take a tenth of the catch.

Pension fund: Contributions exceeded payments for the last time this year, as the actuary had
foreseen. The portfolio returned 4.8 percent after fees, helped by government bonds and held back by
office property. Members live about two years longer than the tables assumed a decade ago. No change
in benefits is proposed, but the employer's rate will rise gradually.

Telescope time: Cloud spoiled 96 nights, and a jammed shutter another five. The remaining hours were
divided among nineteen projects, of which the largest follows the brightness of variable stars. A
graduate student noticed a faint comet on plates taken for quite another purpose. Glare from the new
motorway is a growing nuisance, and the council has agreed to shield its lamps.

Recycling rounds: Glass is collected separately again, since broken bottles were contaminating the
paper. Households soon grew used to the extra box. Flats remain difficult: shared bins attract
furniture, paint and even car batteries. A caretaker who checks them each morning has achieved more
than any poster, and the scheme will be extended to six further estates.

Bakery ovens: The new deck oven reaches its working temperature in forty minutes and uses a quarter
less gas. Rye loaves needed a wetter dough before their crust came out as customers remember it.
Apprentices start at four, an hour later than before. Unsold bread goes to a shelter on weekdays,
and whatever is left on Saturday is dried and milled into crumbs.

Flood warnings: Gauges in the hills give the town roughly five hours of notice. During the exercise
in November, wardens reached 83 percent of the listed homes within that time. Several sirens could
not be heard indoors through double glazing. The portable barriers went up quickly, although nobody
could at first find the key to the shed in which they are kept.
"""

# A heading, and its paragraph.
SECTIONS = [
    (heading, " ".join(paragraph.split()))
    for section in _TEXT.strip().split("\n\n")
    for heading, _, paragraph in [section.partition(": ")]
]
