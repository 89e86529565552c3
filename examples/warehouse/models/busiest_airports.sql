select name, count(*) as flights
from flights_flown
join raw_airports on faa = dest
group by name
order by flights desc, name
limit 3
